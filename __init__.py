"""The scene daemon for vehicles. Subscribers start at `roadscene.runtime.client`."""
