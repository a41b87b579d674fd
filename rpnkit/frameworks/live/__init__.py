"""What every adapter does with a live model: view it, borrow it, record its call, and refuse some of its parts."""
