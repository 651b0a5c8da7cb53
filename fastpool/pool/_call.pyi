# Only other extensions use this one, through _call.pxd.
