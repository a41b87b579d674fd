"""What every adapter does with a live model: view it, borrow it, record its call, and refuse what we would not match."""
