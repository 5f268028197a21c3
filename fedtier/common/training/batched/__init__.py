"""Many small jobs in one pass. It is tested to give what the reference loop gives."""
