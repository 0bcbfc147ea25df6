"""One step on a cache: rotary embedding, appending the new keys, and attention, as one plan."""
