"""Files as columns: reading them, finding out what their text means, and writing predictions."""
