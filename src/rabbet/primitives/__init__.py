"""One record per operation, one file per family. Operands arrive promoted and broadcast."""
