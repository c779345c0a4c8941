"""Reads `Settings` from a ClassBalancer's execution properties."""

from tfx_balance.planning.settings import Settings

from_properties = Settings.from_properties
