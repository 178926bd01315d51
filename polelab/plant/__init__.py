"""The cart-pole plant: parameters, physics, reward, initial states and disturbances."""
