# Only other extensions use this one, through _convert.pxd.
