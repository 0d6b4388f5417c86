"""The measurements behind `bench`, `check` and `soak`. No other product code imports this."""
