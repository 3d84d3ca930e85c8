"""From a source of items to sequences of indices, and back to items on the device."""
