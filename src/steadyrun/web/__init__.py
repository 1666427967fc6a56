"""The page of `watch` and `report`. No torch."""
