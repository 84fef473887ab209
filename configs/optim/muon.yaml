# Muon for hidden matrices; AdamW for embeddings, routers, gains and depth queries.
name: muon
