"""Expressions that mean the same for NumPy and Rabbet, as `xp`, on a (3, 4) x and a (4, 4) y."""

import functools

MOVING = [
    "xp.reshape(x, (2, -1)), x.reshape(4, 3), x.reshape(-1), x.ravel(), x.flatten()",
    "xp.permute_dims(x, (1, 0)), x.T, x.mT, x.transpose(), x.swapaxes(0, -1)",
    "xp.moveaxis(x.reshape(3, 2, 2), (0, 1), (-1, 0)), xp.matrix_transpose(x)",
    "xp.expand_dims(x, (0, -1)), xp.squeeze(x[:1], 0), x[None, :1].squeeze()",
    "xp.broadcast_to(x[:, None], (2, 3, 2, 4)), *xp.broadcast_arrays(x[:, :1], y[0])",
    "xp.concat([x, y]), xp.concat((x, y), axis=None), xp.stack([x, x]), xp.stack([y, y], -1)",
    "*xp.unstack(x, axis=1), xp.flip(x), xp.flip(x, axis=-1), xp.tile(x, (2, 1, 2))",
    "xp.roll(x, 5), xp.roll(x, (1, -1), axis=(0, 1)), xp.repeat(x, 2), x.repeat([1, 0, 2], 0)",
    "xp.tril(x, k=1), xp.triu(x, k=-1), *xp.meshgrid(x[0], x[:, 0], y[0, :2])",
    "xp.take(x, [3, -1, 0], axis=1), x.take([[5, 5]]), xp.take_along_axis(x, xp.argsort(x), 1)",
    "xp.sort(x), xp.sort(x, axis=0), xp.argsort(x, axis=0, stable=True), xp.sort(x, axis=None)",
    "xp.searchsorted(xp.sort(y[0]), x), xp.searchsorted(x[0], x, 'right', xp.argsort(x[0]))",
    "xp.isin(x, x[1]), xp.isin(x, y[:0]), xp.isin(y, x, invert=True), xp.isin(1, x)",
    "xp.linalg.diagonal(x, offset=1), x.diagonal(-1), x.diagonal(9), x.diagonal(1, 1, 0)",
    "xp.pad(x, 1), xp.pad(x, ((0, 2), (1, 0)), constant_values=((1, 1), (0, 1)))",
    "xp.pad(x, (5, 9), 'edge'), xp.pad(x, (5, 9), 'wrap'), xp.pad(x[:1], 2, 'reflect')",
    "xp.pad(x, (5, 9), 'reflect'), xp.pad(x, [[7], [9]], 'symmetric')",
    "xp.pad(x, 1, 'maximum'), xp.pad(x, 2, 'minimum', stat_length=(1, 2))",
    "xp.fft.fftshift(x), xp.fft.ifftshift(x, axes=0), xp.real(x), xp.imag(x), x.copy()",
    "xp.where(x > y[0], x, y[1]), xp.where(x > y[0], x, 1), xp.clip(x, y[0], None)",
    "xp.max(x), x.max(0), xp.min(x, axis=(1,), keepdims=True), x.min()",
    "x.argmax(), xp.argmax(x, axis=1, keepdims=True), xp.argmin(x, axis=0), x.argmin(1)",
    "xp.all(x), x.any(0), x.all(1), xp.count_nonzero(x, axis=0), xp.any(x, axis=())",
    "xp.zeros_like(x), xp.ones_like(x), xp.full_like(x, 1), xp.eye(3, 4, k=1, dtype=x.dtype)",
    "x.astype(xp.complex128), xp.astype(x, xp.bool), xp.asarray([x[0], y[0]])",
]
ARITHMETIC = [
    "xp.sum(x), x.sum(0), xp.sum(x, axis=(0, 1), keepdims=True), x[:0].sum(0), x.sum(())",
    "xp.prod(x, axis=0), x[:1].prod(), x.mean(), xp.mean(x, axis=1, keepdims=True)",
    "x.var(), xp.var(x, axis=0, correction=1), x.std(1, ddof=1), xp.std(x)",
    "xp.cumulative_sum(x, axis=1, include_initial=True), x.cumsum(), x.cumsum(0), x.cumprod(1)",
    "xp.diff(x), xp.diff(x, n=2, axis=1, prepend=x[:, :1], append=x), xp.diff(x, n=5)",
    "x @ y, x @ y[0], x[0] @ y, x[0] @ y[0], x @ xp.stack([y, y]), xp.stack([x, x]) @ y",
    "x[None] @ xp.stack([y, y]), x.dot(y), x[:, :0] @ y[:0], x[:1, :1] @ y[:1]",
    "xp.tensordot(x, y, axes=1), xp.tensordot(x, x), xp.tensordot(x, y, axes=([1], [1]))",
    "xp.vecdot(x, y[0]), xp.vecdot(x, x, axis=-2), xp.linalg.outer(x[0], x[:, 0])",
    "xp.einsum('ij,jk', x, y), xp.einsum('ji', x), xp.einsum('ii', y), xp.einsum('ii->i', y)",
    "xp.einsum('ij,jk,lk->li', x, y, x), xp.einsum('...j,...j->...', x[:, None], y)",
    "xp.einsum('ij,ij->j', x, x[:1]), xp.einsum('i,j', x[0], y[0]), xp.einsum('ij,kl->k', x, y)",
    "xp.einsum(x, [0, 1], y, [1, 2], [2, 0]), xp.einsum('bij,bjk->bik', x[None], y[None])",
    "xp.einsum('iji->j', x.reshape(2, 3, 2)), xp.einsum(',i->i', x[0, 0], y[0])",
    "xp.linalg.trace(x, offset=1), y.trace(), xp.linalg.matrix_power(y, 3)",
    "xp.linalg.matrix_power(y, 0), xp.linalg.cross(x[:, :3], y[0, :3])",
    "xp.pad(x, (2, 1), 'mean'), xp.pad(x, 1, 'median', stat_length=((2, 3), (4, 9)))",
    "xp.pad(x, (2, 4), 'linear_ramp', end_values=(1, 3))",
    "xp.pad(x, (7, 9), 'reflect', reflect_type='odd')",
    "xp.pad(x, (7, 9), 'symmetric', reflect_type='odd')",
    "*[xp.linalg.vector_norm(x, axis=1, ord=p) for p in (2, 1, 0, 3, 0.5, -1, xp.inf, -xp.inf)]",
    "*[xp.linalg.matrix_norm(x, ord=p, keepdims=True) for p in ('fro', 1, -1, xp.inf, -xp.inf)]",
]
FACTORISING = [
    "*[xp.linalg.matrix_norm(x, ord=p) for p in ('nuc', 2, -2)], xp.linalg.matrix_rank(x)",
    "xp.linalg.det(y), *xp.linalg.slogdet(y), xp.linalg.inv(y), xp.linalg.matrix_power(y, -2)",
    "xp.linalg.solve(y, x[0]), xp.linalg.solve(xp.stack([y, y.T]), x.T)",
    "xp.linalg.cholesky(x @ xp.conj(x.T)), xp.linalg.cholesky(y @ xp.conj(y.T), upper=True)",
    "xp.linalg.cholesky(y + 9 * xp.eye(4, dtype=y.dtype)), xp.linalg.pinv(x), xp.linalg.pinv(x.T)",
    "xp.linalg.eigvalsh(y), xp.linalg.eigh(y).eigenvalues, abs(xp.linalg.eigh(y).eigenvectors)",
    "xp.sort(xp.linalg.eigvals(y).real), xp.sum(abs(xp.linalg.eig(y).eigenvectors), axis=1)",
    "*xp.linalg.qr(x), *xp.linalg.qr(x.T), *xp.linalg.qr(y)",
    "*map(abs, xp.linalg.qr(x.T, mode='complete')), *map(abs, xp.linalg.svd(x))",
    "xp.linalg.svdvals(x), *map(abs, xp.linalg.svd(x.T, full_matrices=False))",
    "(lambda u, s, vh: u @ vh)(*xp.linalg.svd(y)), *map(abs, xp.linalg.svd(x.T))",
    "xp.fft.fft(x), xp.fft.ifft(x, n=5, axis=0, norm='ortho'), xp.fft.fft(x, n=2, norm='forward')",
    "xp.fft.fftn(x), xp.fft.ifftn(x, s=(2, -1), axes=(0, 1)), xp.fft.irfftn(x)",
    "xp.fft.irfft(x), xp.fft.irfft(x, n=7, norm='ortho'), xp.fft.hfft(x, n=4, norm='forward')",
    "xp.fft.rfft(x.real), xp.fft.rfft(x.real, axis=0), xp.fft.rfftn(x.real), xp.fft.ihfft(x.real)",
]


@functools.cache
def _code(expression):
    return compile(f"({expression},)", "<case>", "eval")


def evaluate(expression, xp, x, y):
    return eval(_code(expression), {"xp": xp, "x": x, "y": y})
