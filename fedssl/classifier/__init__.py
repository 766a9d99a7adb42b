"""A head that is fitted from the sites' sums alone, and what it is worth to each of them."""
