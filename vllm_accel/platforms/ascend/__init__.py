"""Ascend's NPUs: their chips, backends and limits, and the platform class."""
