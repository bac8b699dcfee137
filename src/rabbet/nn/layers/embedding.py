"""Tables with a learnt row for each integer."""

from typing import Any, Self

from rabbet.arrays import Array
from rabbet.base.arguments import as_int
from rabbet.base.errors import ShapeError
from rabbet.nn import functional as F
from rabbet.nn import init
from rabbet.nn.functional.bags import MODES
from rabbet.nn.functional.dense import padding_row
from rabbet.nn.functional.operands import check_option
from rabbet.nn.module import Module
from rabbet.nn.parameter import Parameter


class _Table(Module):
    # The defaults, which a layer from an older pickle also goes by.
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False

    def _make(self, rows: int, width: int, padding: int | None, device: Any, dtype: Any) -> None:
        self.num_embeddings = rows = as_int(rows, "num_embeddings", 0)
        self.embedding_dim = width = as_int(width, "embedding_dim", 0)
        self.padding_idx = None if padding is None else padding_row(padding, rows)
        self.weight = Parameter.lazy((rows, width), dtype, device)
        self.weight.materialize((rows, width), self._fill)

    @classmethod
    def _holding(cls: Any, embeddings: Any, freeze: bool, **options: Any) -> Any:
        weight = Parameter(embeddings, not freeze)
        if weight.ndim != 2:
            raise ShapeError(f"the table must have shape (rows, width), not {weight.shape}")
        layer = cls(weight.shape[0], 0, **options)
        layer.weight, layer.embedding_dim = weight, weight.shape[1]
        return layer

    def _fill(self, weight: Array) -> None:
        init.normal_(weight)
        if self.padding_idx is not None:
            weight[self.padding_idx] = 0

    def reset_parameters(self) -> None:
        """Draw new rows from the standard normal distribution."""
        self._fill(self.weight)

    def _options(self) -> dict[str, Any]:
        names = "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"
        return _changed({name: getattr(self, name) for name in names})

    def _narrowed(self, rows: Array) -> Array:
        # Casting after the look-up touches only the rows used, and sums their gradients wide.
        return rows if self.compute_dtype is None else rows.astype(self.compute_dtype)

    def extra_repr(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options().items())
        return f"{self.num_embeddings}, {self.embedding_dim}{options}"


def _changed(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value != getattr(_Table, name)}


class Embedding(_Table):
    """A table with one learnt row for each integer. Row `padding_idx` starts and stays zero.

    With `sparse`, a step of SGD, Adagrad or SparseAdam costs only the rows that were looked up.
    `functional.embedding` explains the other options.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self._make(num_embeddings, embedding_dim, padding_idx, device, dtype)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        padding_idx: int | None = None,
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """A layer that holds a copy of a table, frozen unless `freeze` is False."""
        layer = cls._holding(embeddings, freeze, padding_idx=padding_idx)
        layer.max_norm, layer.norm_type = max_norm, norm_type
        layer.scale_grad_by_freq, layer.sparse = scale_grad_by_freq, sparse
        return layer

    def forward(self, input: Any) -> Array:
        return self._narrowed(F.embedding(input, self.weight, **self._options()))


class EmbeddingBag(_Table):
    """The "sum", "mean" or "max" of each bag of a table's rows. See `functional.embedding_bag`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        check_option("EmbeddingBag", "mode", mode, *MODES)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.include_last_offset = mode, include_last_offset
        self._make(num_embeddings, embedding_dim, padding_idx, device, dtype)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """A layer that holds a copy of a table, frozen unless `freeze` is False."""
        return cls._holding(
            embeddings,
            freeze,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            mode=mode,
            sparse=sparse,
            include_last_offset=include_last_offset,
            padding_idx=padding_idx,
        )

    def _options(self) -> dict[str, Any]:
        ending = {"include_last_offset": True} if self.include_last_offset else {}
        return {"mode": self.mode} | super()._options() | ending

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Array:
        options = self._options() | {"per_sample_weights": per_sample_weights}
        return self._narrowed(F.embedding_bag(input, self.weight, offsets, **options))
