"""The operators of the domain com.microsoft that published models use."""
