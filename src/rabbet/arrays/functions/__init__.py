"""The functions of the Array API standard, and those of NumPy's that go with them."""
