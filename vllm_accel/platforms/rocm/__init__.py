"""AMD's cards: their chips, backends and known faults, and the platform class."""
