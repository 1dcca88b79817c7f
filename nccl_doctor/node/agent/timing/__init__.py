"""Sums up each rank's latest steps for the heartbeat. `nccl_doctor.stragglers` compares the ranks."""
