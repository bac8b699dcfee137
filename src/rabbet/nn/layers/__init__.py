"""The layers, one family to a file. `rabbet.nn` exports them."""
