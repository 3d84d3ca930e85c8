"""Files, here or in a bucket, with their locks and caches; and the machine's free memory."""
