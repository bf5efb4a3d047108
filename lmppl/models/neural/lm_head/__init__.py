"""Compute log-probabilities from last hidden states without materializing a batch's logits."""
