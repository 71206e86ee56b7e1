-- Run once, when the volume is new. Temporal's role cannot reach the conversations.
\getenv perdure_password POSTGRES_PERDURE_PASSWORD
\getenv temporal_password POSTGRES_TEMPORAL_PASSWORD
CREATE ROLE perdure LOGIN PASSWORD :'perdure_password';
CREATE ROLE temporal LOGIN PASSWORD :'temporal_password';
CREATE DATABASE perdure OWNER perdure;
CREATE DATABASE temporal OWNER temporal;
CREATE DATABASE temporal_visibility OWNER temporal;
REVOKE ALL ON DATABASE perdure, temporal, temporal_visibility FROM PUBLIC;
