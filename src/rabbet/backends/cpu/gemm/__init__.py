"""Matrix products, in the manner of BLIS."""
