"""Publishes results to an MQTT broker, with Home Assistant discovery."""
