"""The user's photos and tensors, as a check reads them."""
