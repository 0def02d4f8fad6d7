"""`make soak`: many mixed requests on real engines, while some of them are killed and frozen."""
