# Only other extensions use this one, through _dispatch.pxd.
