# Only other extensions use this one, through _queue.pxd.
