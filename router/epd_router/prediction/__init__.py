"""Prediction keeps what the scheduler needs to foresee a call's time. It is told the time, in milliseconds."""
