"""What a packed dataset is made of: its recipe's nodes, and how tables are cut and joined."""
