"""PyTorch programs and models, through two doors over one table of operators.

`translation` runs PyTorch code on fake tensors, which give PyTorch's own shapes, dtypes and
aliasing, and does each operator's work on arrays beside them. `backend` does that to the graphs of
`torch.compile`, and `modules` to a Module's own `forward`.
"""
