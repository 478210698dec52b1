"""An hour's folder of records: its layout, its CID, and where it is published and fetched."""
