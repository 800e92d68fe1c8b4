"""The model of a plant over time, which learning and control share."""
