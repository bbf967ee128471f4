"""EAGLE and Eagle3 drafts."""
