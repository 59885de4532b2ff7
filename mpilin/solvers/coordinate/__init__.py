"""Primal coordinate descent on the exact loss: sequential (CDN), bundled, and Shotgun."""
