"""Optional features, one package each. The core neither imports them nor branches on them."""
