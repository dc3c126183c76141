"""What every layer uses: errors, atomic files, settings, text and images."""
