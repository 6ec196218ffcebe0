"""Mixtures of experts (MoE): grouped matrix products for the experts, the record of their routing, and its replay."""
