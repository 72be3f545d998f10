"""What the environments and the scheduler share: the features, the action rules and the actor."""
