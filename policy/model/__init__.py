"""Quantities, and the slim typed objects that raw JSON becomes at the edge."""
