# Only other extensions use this one, through _measure.pxd.
