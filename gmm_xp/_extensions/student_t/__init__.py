"""Student-t components: Gaussians whose precision each row scales by a gamma variable u."""
