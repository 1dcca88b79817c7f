"""The node agent: turns probe records, process states and py-spy stacks into snapshots."""
