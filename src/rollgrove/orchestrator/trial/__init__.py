"""The findings of `rollgrove try`, which samples and scores a few groups (a trial) and trains on none of them."""
