"""Moving pages from the ranks of a prefill worker to the ranks of a decode worker."""
