"""cuDNN 9, typed. `rabbet.cudnn` is its public face."""
