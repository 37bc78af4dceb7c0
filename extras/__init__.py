"""All that goes beyond the four stages. They work without this folder."""
