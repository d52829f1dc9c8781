"""The scheduler extender protocol: filter, prioritize, bind and preempt."""
