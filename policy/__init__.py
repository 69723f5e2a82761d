"""The networks: the vision-language interaction module (VLIM), its decoder and the contour head."""
