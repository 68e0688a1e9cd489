"""All that talks to Spark. Internal."""
