"""`NCCL_DOCTOR_LINK`: pools the evidence of launchers that share no directory.

Each launcher starts a *link process*, which only copies files between run directories. On rank 0's node it is the
`listener`, and its `collector` stores the other nodes' heartbeats and snapshots. On every other node it is a `dialer`,
and its `mirror` stores the leader's requests and verdict. Launchers and node agents thus work as on a shared directory.

Only the link process and `check` import pyzmq. (`nccl_doctor.links` is unrelated: that is `check --links`.)
"""
