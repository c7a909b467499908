"""The Feetech and Dynamixel wire protocols, and a servo bus that uses either."""
